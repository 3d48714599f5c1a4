"""HTTP in front of a `Model`. Knows nothing of tensors or placement.

`run.py` listens and `app.py` lists the routes. Each protocol is a module that checks a request,
submits it and words the answer. What they share is in `fields.py` (request bodies), `delivery.py`
(streams and cancellation) and `errors.py`.
"""
