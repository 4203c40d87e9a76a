"""Sends a mistake, and checks what the refusal says."""

import pytest

from kernelserve.errors import ServiceError
from ops import graphs
from ops.graphs import is_public


def private_refusal(op, words, **body):
    with pytest.raises(ServiceError) as caught:
        graphs.run(op, **body)
    message = caught.value.message
    assert all(word in message.removeprefix(op) for word in words), message
    return caught.value.code


def refusal(server, op, words, **body):
    """Sends a mistake twice, since a plan left by the first call must not let the second pass."""
    if not is_public(op, body.get("attrs")):
        return private_refusal(op, words, **body)
    first, second = (server.request("POST", f"/v1/ops/{op}", body) for _ in range(2))
    assert (first.status, second.status) == (422, 422), second.body
    message = second.body["error"]["message"]
    assert message.startswith(f"{op}: "), message
    assert all(word in message.removeprefix(op) for word in words), message
    return second.body["error"]["code"]
