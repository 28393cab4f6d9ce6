"""Conversations: rendering them with a chat template, and finding the assistant's tokens.

A template writes one string, and does not say which part of it is the assistant's. Searching the
string for a reply goes wrong when a template edits the reply or a user quotes it. So the template
is traced while it runs. A row passes through these modules:

- `messages` reads it, in any trainer's format, as a list of OpenAI-style messages.
- `dialect` gives contents and tool arguments the form that this template can render.
- `control_tokens` hides text that spells a control token, so that it is tokenized as text.
- `template` renders it, in `sandbox` and within `limits`, and records each message's segment.
- `inventory` lists its texts, and `omissions` counts those that the template left out.
- `targets` cuts the header and the trailing text from each of the assistant's segments.
  `turn_frame` learns what those are from `probes`, which are made-up conversations.
- `untrained` finds the text inside a message that the row switches off.

Most rows are only roles and strings. For those, the steps run once for each sequence of roles, with
markers as texts, and give a `stencil` to fill in. `watcher` proves that the template allows that.

With `--targets each`, `each_turn` first cuts a conversation into one or more documents. For a
preference row, `sides` takes the place of `messages`, and gives a conversation for each side.

`renderer` runs these steps, and `conversations` tokenizes the result. Start reading there.
"""
