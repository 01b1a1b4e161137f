"""Tables and figures as text, HTML, LaTeX and images."""
