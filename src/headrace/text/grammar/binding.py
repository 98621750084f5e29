"""From what a request asks of a reply to the grammar that enforces it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from headrace.errors import RequestError
from headrace.text.grammar.checking import StrictCalls
from headrace.text.grammar.compiler import GrammarCompiler, GrammarTooLargeError
from headrace.text.grammar.constraints import Binding
from headrace.text.grammar.grammars import calls_grammar, either, no_calls_grammar, output_grammar
from headrace.text.grammar.relaxing import Relaxed, names_and_types
from headrace.text.reply.options import OutputFormat, ReplyOptions
from headrace.text.reply.parts import ToolCall
from headrace.text.templates.chat import ChatPrompt
from headrace.text.tools import Tool

logger = logging.getLogger(__name__)

_MOST_NAMED = 5


def bind(compiler: GrammarCompiler, prompt: ChatPrompt, options: ReplyOptions) -> Binding:
    """What is not strict gives way, step by step, until the rest can be enforced."""
    tools, output = options.callable, None if options.tool_choice == "required" else options.output
    try:
        return _bind(compiler, prompt, options, tools, output)
    except GrammarTooLargeError:
        if all(tool.strict for tool in tools):
            raise
    except RequestError as error:
        output = _relaxed_output(output, error) if output else None
        if all(tool.strict for tool in tools) and (output is None or output.strict):
            raise
        tools = [
            tool if tool.strict else replace(tool, parameters=Relaxed(tool.parameters).schema)
            for tool in tools
        ]
        try:
            return _bind(compiler, prompt, options, tools, output)
        except RequestError:
            if all(tool.strict for tool in tools):
                raise
    tools = [tool if tool.strict else names_and_types(tool) for tool in tools]
    return _bind(compiler, prompt, options, tools, output)


def strict_check(compiler: GrammarCompiler, tools: Sequence[Tool]) -> Callable[[ToolCall], bool]:
    try:
        return StrictCalls(compiler, tools).accepts
    except RequestError as error:
        for tool in tools:
            _name_the_cause(f"the strict tool {tool.name!r:.80}", Relaxed(tool.parameters), error)
        raise


def _bind(
    compiler: GrammarCompiler,
    prompt: ChatPrompt,
    options: ReplyOptions,
    tools: Sequence[Tool],
    output: OutputFormat | None,
) -> Binding:
    parser = prompt.format.tools
    answer_opener = prompt.format.reasoning.answer_opener if prompt.starts_reply else ""
    forms = [("", calls_grammar(parser, tools, not options.parallel_calls))] if tools else []
    if output or not tools:
        answer = output_grammar(output) if output else no_calls_grammar(parser)
        forms.append((answer_opener, answer))
    grammar = compiler.compile(either(forms))
    if output or options.tool_choice == "required" or not tools:
        return Binding(grammar)
    return Binding(grammar, parser.openers, parser.leading)


def _relaxed_output(output: OutputFormat, error: RequestError) -> OutputFormat:
    if output.kind != "json_schema":
        return output
    relaxed = Relaxed(output.source)
    if output.strict:
        _name_the_cause("the strict response schema", relaxed, error)
        return output
    if left_out := relaxed.left_out + relaxed.unions:
        logger.warning("Not enforced in a response schema: %r", _listed(left_out))
    return replace(output, source=relaxed.schema)


def _name_the_cause(subject: str, relaxed: Relaxed, error: RequestError) -> None:
    if causes := relaxed.left_out or (relaxed.unions if "oneOf" in str(error) else []):
        raise RequestError(
            f"in {subject}, {_listed(causes)} cannot be enforced; remove it, or set strict to "
            f"false ({error})"
        ) from None


def _listed(causes: Sequence[str]) -> str:
    return ", ".join(cause[:120] for cause in causes[:_MOST_NAMED])
