import jinja2
import pytest

from headrace.text.templates.sandbox import Template

SET = "{% set n.found = true %}"
SEARCHES = [
    "{% if not n.found %}{{ m.x }}{% if m.x %}" + SET + "{% endif %}{% endif %}",
    "{% if n.found %}{% elif m.x %}" + SET + "{% else %}{{ m.x }}{% endif %}",
    "{% if m.x %}" + SET + "{% endif %}",
]
LOOKALIKES = [
    "{% if not m.x %}{{ m.x }}{% endif %}",
    "{% if not loop.first %}{{ m.x }}{% endif %}",
    "{% if m.x %}{% else %}{{ m.x }}{% endif %}",
    "{% if m.x %}{% set n.found = m.x %}{% endif %}",
    "{% if m.x %}" + SET + "{% else %}{% set n.found = false %}{% endif %}",
    "{% if not n.found %}" + SET + "{% elif m.x %}{{ m.x }}{% endif %}",
    "{% if not n.found %}" + SET + "{% endif %}{{ m.x }}",
]


@pytest.mark.parametrize("body", SEARCHES + LOOKALIKES)
def test_a_search_stops_early_and_writes_what_jinja_does(body):
    source = "{% set n = namespace(found=false) %}{% for m in messages %}" + body
    source += "{% endfor %}{{ n.found }}"
    messages = [{"x": x} for x in (0, 1, 0, 2, 0, 3, 0)]
    unread = iter(messages)
    written = Template(source).render({"messages": unread})
    assert written == jinja2.Template(source).render(messages=messages)
    assert bool(list(unread)) == (body in SEARCHES)
