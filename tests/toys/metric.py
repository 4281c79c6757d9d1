"""A whole metric: the page faults of a step, in all ranks together."""

from pathlib import Path

from ipubench.jobs.metrics import Metric, register_metric, summed


class PageFaults(Metric):
    def read(self, pid):
        return {"page_faults": int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[7])}

    def fields(self, result, ranks):
        return {"page_faults_per_step": summed(ranks)["page_faults"] / result.plan.steps}

    def rows(self, result):
        if (faults := getattr(result, "page_faults_per_step", None)) is not None:
            yield "page faults", f"{faults:.1f} a step"


register_metric(PageFaults())
