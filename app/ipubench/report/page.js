// Draws the charts in the reader's colours, and makes the copy buttons work. The page is readable without it.
const dark = matchMedia("(prefers-color-scheme: dark)");

function draw(chart) {
  const colour = name => getComputedStyle(document.body).getPropertyValue(name).trim();
  const { data, layout } = JSON.parse(chart.dataset.figure);
  const axis = { fixedrange: true, automargin: true, gridcolor: colour("--line"), zerolinecolor: colour("--faint") };
  Plotly.react(chart, data, {
    ...layout,
    xaxis: { ...axis, zeroline: false, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
    font: { family: "system-ui, sans-serif", size: 12, color: colour("--text") },
    hoverlabel: { bgcolor: colour("--card"), bordercolor: colour("--faint"), font: { color: colour("--text") }, align: "left" },
    hovermode: "closest",
    hoverdistance: 40,
    dragmode: false,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    margin: { l: 10, r: 10, t: 28, b: 10 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
  }, { displayModeBar: false, responsive: true });
}

// A page may hold hundreds of charts, so each is drawn when it comes near the screen.
const near = new IntersectionObserver(entries => entries.filter(entry => entry.isIntersecting).forEach(entry => {
  near.unobserve(entry.target);
  draw(entry.target);
}), { rootMargin: "2000px" });

document.body.classList.add("scripted");
document.querySelectorAll(".chart").forEach(chart => near.observe(chart));
dark.addEventListener("change", () => document.querySelectorAll(".js-plotly-plot").forEach(draw));
document.querySelectorAll(".listing button").forEach(button => button.addEventListener("click", () => {
  const listing = button.parentElement.querySelector("pre");
  const copied = () => { button.textContent = "Copied"; };
  // Browsers offer the clipboard only to pages from a file or over HTTPS.
  if (navigator.clipboard) return navigator.clipboard.writeText(listing.textContent).then(copied);
  getSelection().selectAllChildren(listing);
  if (document.execCommand("copy")) copied();
}));
