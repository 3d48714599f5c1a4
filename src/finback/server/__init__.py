"""The HTTP server in front of a `Model`. It knows no tensors, and shows a placement only as data.

`run.py` opens the socket (`http/listening.py`), and runs uvicorn on the ASGI app of `app.py`.
`http/connections.py` bounds the connections, and `startup.py` stands in until the model has loaded.
A chat request then goes in through these files:

1. `http/access_log.py` gives it an id and starts the clock, and `http/guard.py` checks the host,
   the origin and the key (`keys.py`).
2. `http/endpoint.py` makes the request's `Ticket`, reads the body (`http/body.py`) within the
   bounds of `http/uploads.py`, and calls the path's handler (`routes.py`) in a thread.
3. The handler (`openai/chat_completions.py`, `openai/responses.py` or `anthropic/messages.py`)
   validates the JSON with the `*_request.py` beside it, which yields a `Conversation`
   (`protocol/conversation.py`).
4. `protocol/turn.py` has `finback.chat` apply the chat template and compile the masks of
   structured output. `protocol/sampling.py` adds the sampling parameters and calls `Ticket.submit`.
5. `http/admission.py` refuses the request if the queue is full, and else calls `Model.submit`.

The engine's thread fills the `Generation` that this returns, and the answer goes out on the event
loop:

6. `protocol/turn.py` awaits each token, and parses it into reasoning, content and tool calls.
7. The handler's file formats those deltas, with `openai/choices.py` for Chat Completions and with
   `protocol/blocks.py` for Responses and Messages.
8. `http/delivery.py` sends one JSON document or server-sent events, and watches for a disconnect.
9. However the response ends, `http/endpoint.py` closes the `Ticket`, which cancels what still runs.
   `http/access_log.py` logs one line and hands it to `metrics.py`.

`openai/completions.py` has no template and no parser, so it goes straight to
`protocol/sampling.py`. `http/errors.py` formats an exception from any step for the client, and
`http/failure.py` for the log. `tokens.py`, `models.py`, `status.py`, `metrics.py`, `openapi.py`
and `web_ui/` serve the routes that generate nothing. Nothing in `http/` imports a route.
"""
