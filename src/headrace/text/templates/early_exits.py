"""Ending a template's searches once they have found something.

Templates that avoid `break` search the whole chat for each message, which takes quadratic time.
"""

from jinja2 import nodes


def add_early_exits(template: nodes.Template) -> nodes.Template:
    """Only where the loop's remaining steps could neither write nor change anything."""
    for loop in template.find_all(nodes.For):
        match loop:
            case nodes.For(body=[nodes.If() as only], else_=[], test=None, recursive=False):
                _add_exit(only, {"loop", *_names(loop.target)})
    return template


def _add_exit(only: nodes.If, changing: set[str]) -> None:
    match only:
        case nodes.If(test=nodes.Getattr(node=nodes.Name(name=flags)), body=[]):
            branch = only.body
        case nodes.If(
            test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=flags))), elif_=[], else_=[]
        ):
            branch = only.else_
        case nodes.If(
            body=[nodes.Assign(target=nodes.NSRef(name=flags), node=nodes.Const())],
            elif_=[],
            else_=[],
        ) if not only.find(nodes.Call):
            branch = only.body
        case _:
            return
    if flags not in changing:
        branch.append(nodes.Break(lineno=only.lineno))


def _names(target: nodes.Node) -> list[str]:
    found = [target] if isinstance(target, nodes.Name) else target.find_all(nodes.Name)
    return [each.name for each in found]
