"""The routes whose handlers get a `Job`."""

from collections.abc import Mapping
from types import MappingProxyType

from finback.server.anthropic.messages import count_tokens, message
from finback.server.http.endpoint import Handler
from finback.server.openai.chat_completions import chat_completion
from finback.server.openai.completions import completion
from finback.server.openai.responses import response
from finback.server.page.route import markdown
from finback.server.tokens import detokenize, tokenize, tokenizer_info

POST_ROUTES: Mapping[str, Handler] = MappingProxyType(
    {
        "/v1/chat/completions": chat_completion,
        "/v1/completions": completion,
        "/v1/responses": response,
        "/v1/messages": message,
        "/v1/messages/count_tokens": count_tokens,
        "/tokenize": tokenize,
        "/detokenize": detokenize,
        "/page/markdown": markdown,
    }
)

GET_ROUTES: Mapping[str, Handler] = MappingProxyType({"/tokenizer_info": tokenizer_info})
