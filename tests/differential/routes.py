"""The routes by which a function and its arguments can reach a worker."""

import operator

from scaler import Client

TIMEOUT_SECONDS = 60


def apply_call(call):
    function, arguments = call
    return function(*arguments)


def return_argument(argument):
    return argument


def submit_child(function, *arguments):
    with Client() as client:
        return client.submit(function, *arguments).result()


def call_by_route(client, route, function, *arguments):
    """Return `function(*arguments)`, computed through `client` according to `route`."""
    call = function, arguments
    match route:
        case "callable":
            future = client.submit(function, *arguments)
        case "argument":
            future = client.submit(operator.call, function, *arguments)
        case "future":
            future = client.submit(apply_call, client.submit(return_argument, call))
        case "send_object":
            future = client.submit(apply_call, client.send_object(call))
        case "nested":
            future = client.submit(submit_child, function, *arguments)
        case "result":
            return apply_call(client.submit(return_argument, call).result(TIMEOUT_SECONDS))
    return future.result(TIMEOUT_SECONDS)
