"""Messages, tools and schemas in; reasoning, content and tool calls out.

`LLM`, the command line and the server each describe a request as a `Job`. The `Processor` makes a
`Choice` for each of its replies, which holds the engine's request and reads the engine's events.
"""
