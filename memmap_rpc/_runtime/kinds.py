"""The kinds of message between two runtimes.

The note of a request is a pair: a list whose meaning depends on the kind, and the tokens that the
sender has dropped since its last request. The note of a reply lists its refs.
"""

# Requests that run a function. The list has the refs among the arguments.
SERVICE = 1  # The library's own. It gets a thread at once, and a shutdown does not wait for it.
CALL = 2  # Its caller is waiting, so it gets a thread at once.
ASYNC_CALL = 3
REMOTE = 4  # The result stays with the callee, as a ref whose id is that of the request.

# Requests about refs.
FETCH = 5  # The list has the ref whose value is wanted.
AWAIT = 6  # The same, but the reply says only that the value exists.
STORE = 7  # The message itself becomes the value of a new ref.
FILL = 8  # The same, for a ref that the receiver has made and may have given up.
FORK = 9  # The list has a token that the sender is giving to a third worker.
AUDIT = 10  # The list has tokens that a dead worker may not have lived to deliver.
VOID = 11  # The list has tokens that were never delivered. With none, it only carries drops.

# Replies.
RESULT = 12  # The body is the result, or a Failure.
CREATED = 13  # The answer to REMOTE.
ELSEWHERE = 14  # The result needs another transport. The body is a ref to it.
TRACED = 15  # The body is the result, and its trace for an autograd context.
PAUSE = 16  # Too many of the caller's asynchronous calls are queued. It answers no request.
RESUME = 17
