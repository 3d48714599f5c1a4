"""Text to token ids and back: the tokenizer, the prompt format and replies. Imports no torch.

    prompt = encode_chat(tokenizer, messages, tools=tools)       # prompt.py
    parser = ReplyParser(tokenizer, prompt, stop=["END"])        # parser.py
    for token in sampled:
        deltas = parser.push(token.id)                           # reply.py
        if parser.stopped:
            break
    deltas = parser.finish(cut_off=ran_into_the_limit)
    parser.finish_reason, Reply.join(all_deltas)

`formats.py` says how V4's format and V4.1's differ, and `Tokenizer.format` which one applies.
`history.py` respells what clients send, and `length.py` refuses a prompt that is far too long.
Text that is not a chat goes through `TextDecoder` (decoding.py) in the same way.
`CompiledRules` (constraint.py) turns a request's `Rules` (rules.py) into token masks.
`explain_divergence` (divergence.py) says where and why a prompt missed the prefix cache.
"""
