"""The Jinja templates of the report page and of notebook cells."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ray_fair.report import statistics


def render_template(name: str, **variables: Any) -> str:
    """Render `templates/<name>` as HTML. Values in `variables` are escaped."""
    return _create_environment().get_template(name).render(variables)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("ray_fair.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["verdicts"] = statistics
    return environment
