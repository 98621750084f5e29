import tracemalloc

import jinja2
import pytest

from headrace.errors import ModelError, RequestError
from headrace.text.templates.sandbox import Template


def repeated(step, start="'ab'", then=""):
    loop = f"{{% for _ in range(99) %}}{{% set n.v = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(v={start}) %}}{loop}{then}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ raise_exception.__globals__.items() }}",
        "{{ '{0.__class__.__name__}'.format(1) }}",
        "{{ '{a.__class__}'.format_map({'a': 1}) }}",
        "{% include 'other' %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n-1) }}{{ f(n-1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{{ 'x' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(10**10) }}",
        "{{ 'x'.ljust(10**10) }}",
        "{{ '1'.zfill(10**10) }}",
        "{{ 1.5 | round(10**10, 'floor') }}",
        "{{ [1] | batch(10**10, 1) | list }}",
        "{{ [1] | slice(10**10) | list }}",
        "{{ [[1]] | map('batch', 20000, 'x' * 10000) | join }}",
        "{{ ('x' * 50000) | wordwrap(1, wrapstring='y' * 50000) }}",
        "{{ ([[1] * 100] * 100) | sum(start=[]) }}",
        "{{ 'x' | indent(10**10) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '{:{}}'.format(1, 10**10) }}",
        "{{ [[1]] | tojson(indent=10**10) }}",
        "{% set s = 'x' * 50000 %}{{ s.replace('', s) }}",
        "{% set s = 'x' * 50000 %}{{ s | replace(new=s, old='x') }}",
        "{% set s = 'x' * 50000 %}{{ s | join(s) }}",
        "{% set s = 'x' * 50000 %}{{ s.join(s) }}",
        "{% set s = 'x' * 50000 %}{% for _ in s %}{{ s }}{% endfor %}",
        "{% set l = [1] * 5000 %}{% set b %}{% for _ in l %}{{ l }}{% endfor %}{% endset %}",
        repeated("n.v ~ n.v"),
        repeated("n.v + n.v"),
        repeated("n.v * n.v", start="3"),
        repeated("[n.v, n.v]", then="{{ n.v }}"),
        repeated("{'a': n.v, 'b': n.v}.values()", then="{{ n.v }}"),
        "{{ " + "(" * 5000,
    ],
    ids=lambda source: source[:70],
)
def test_a_template_reaches_no_python_and_stays_within_bounds(source):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="chat template failed"):
            Template(source).render({"messages": []})
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def test_ordinary_constructs_render_as_in_transformers():
    source = (
        "{% for k, v in m | items %}{% generation %}{{ k ~ loop.length }}{% endgeneration %}"
        "{% break %}{% endfor %} {{ m | tojson }} {{ 'a-b'.split('-')[::-1] | join('+') }} "
        "{{ '{}!'.format('a b'.replace(' ', '_')) }} {{ '%d' % 7 }} {{ 'a\nb' | indent(2) }}"
    )
    expected = 'z2 {"z": "<é>", "a": 1} b+a a_b! 7 a\n  b'
    assert Template(source).render({"m": {"z": "<é>", "a": 1}}) == expected


def test_filters_render_as_in_plain_jinja():
    source = (
        "{{ 2.567 | round(1) }} {{ 2.5 | round(0, 'ceil') }} {{ [1, 2] | sum }} "
        "{{ rows | sum(attribute='n', start=1) }} {{ 'one two three four' | truncate(9) }} "
        "{{ 'a b' | wordcount }} {{ rows | groupby('n') | length }} {{ 'abc' | batch(2) | list }} "
        "{{ 'abc' | slice(2) | list }} {{ 'a' | center(5) }} {{ 'aa bb' | wordwrap(2) }} "
        "{{ '<b>a</b>' | striptags }} {{ 'a b' | urlencode }} {{ '7'.zfill(3) }}"
    )
    variables = {"rows": [{"n": 1}, {"n": 2}]}
    assert Template(source).render(variables) == jinja2.Template(source).render(variables)


def test_a_template_may_slice_the_conversation_at_each_message():
    source = "{% for m in messages %}{{ messages[loop.index:] | length > 0 }}{% endfor %}"
    assert Template(source).render({"messages": [{"content": "x" * 500}] * 1000}).endswith("False")


def test_the_budget_grows_with_the_conversation():
    source = "{% for m in messages %}{{ '<' + m.content | trim + '>' }}{% endfor %}"
    messages = [{"content": "x" * 5000}] * 1000
    assert len(Template(source).render({"messages": messages})) == 5002 * 1000


def test_a_templates_own_refusal_is_the_requests_fault():
    with pytest.raises(RequestError, match="roles must alternate"):
        Template("{{ raise_exception('roles must alternate') }}").render({})
