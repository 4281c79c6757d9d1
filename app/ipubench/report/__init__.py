"""Results as text, Markdown, JUnit XML, CSV and HTML."""
