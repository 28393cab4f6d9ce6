"""Reading conversations and pairs, as any of the well-known trainers and APIs write them.

`spellings` is the table of names that they use. The other modules convert to OpenAI's format:

- `side_fields` reads what lies beside the conversation: a system prompt, a history, tools.
- `lists` reads a list of messages, with `parts` for their content and `tools` for their calls.
- `turns` puts those parts together as OpenAI's messages.
- `loss_flags` reads which text a message says to train on, and `row_flags` what its row says.
- `pairs` reads an Alpaca instruction, and the rows that go through no chat template.
- `preference` finds the fields of rows that have a chosen and a rejected reply.

Each of them writes what it did not use in the row's `account`, which asks `template_source` what
the chat template reads.
"""
