"""A fake of the subset of IBM Spectrum Symphony's Python API that Scaler uses. Its server is `../symphony.py`."""

import os
import sys
import threading

from rpc_client import call

_SERVER = os.environ["FAKE_SYMPHONY"]
_is_initialized = False


class SoamException(Exception):
    pass


class SessionFlags:
    RECEIVE_SYNC = 2
    FETCH_RESULTS_DIRECTLY = 16


class SessionCloseFlags:
    DESTROY_ON_CLOSE = 0
    DETACH_ON_CLOSE = 1


def _call_server(name, *arguments):
    if not _is_initialized:
        raise SoamException("The API has not been initialized.")
    result, error_message = call(_SERVER, "on_client_call", os.getpid(), name, *arguments)
    if error_message:
        raise SoamException(error_message)
    return result


def _make_class_with_setters(*names):
    def make_setter(name):
        return lambda self, value: setattr(self, name, value)

    return type("Attributes", (), {f"set_{name}": make_setter(name) for name in names})


SessionCreationAttributes = _make_class_with_setters(
    "session_name", "session_type", "session_flags", "max_services", "resource_group_filter", "session_priority"
)
SessionOpenAttributes = _make_class_with_setters("session_id", "session_flags")
TaskSubmissionAttributes = _make_class_with_setters("task_input")


class DefaultTextMessage(_make_class_with_setters("text")):
    def get_text(self):
        return self.text


class DefaultSecurityCallback:
    def __init__(self, user, password):
        self.credentials = user, password


def initialize():
    global _is_initialized
    _is_initialized = True


def connect(application, security):
    _call_server("connect", application, *security.credentials)
    return _Connection()


class _Connection:
    def create_session(self, attributes):
        return _Session(_call_server("create_session", vars(attributes)), attributes.session_flags)

    def open_session(self, attributes):
        return _Session(_call_server("open_session", vars(attributes)), attributes.session_flags)

    def close(self):
        pass


class _Session:
    def __init__(self, session_id, flags):
        self._id, self._flags = session_id, flags

    def get_id(self):
        return self._id

    def send_task_input(self, attributes):
        _call_server("send_task_input", self._id, attributes.task_input.get_text())

    def fetch_task_output(self, count, timeout_seconds):
        if not self._flags & SessionFlags.FETCH_RESULTS_DIRECTLY and timeout_seconds == 0:
            return []  # pushed outputs have not arrived yet
        return [_TaskOutput(*output) for output in _call_server("fetch_task_output", self._id, count)]

    def close(self, flags):
        _call_server("close_session", self._id, flags == SessionCloseFlags.DETACH_ON_CLOSE)


class _TaskOutput:
    def __init__(self, succeeded, text):
        self._succeeded, self._text = succeeded, text

    def is_successful(self):
        return self._succeeded

    def get_exception(self):
        return SoamException(self._text)

    def populate_task_output(self, message):
        message.set_text(self._text)


class _TaskContext:
    def __init__(self, text):
        self._text = text

    def populate_task_input(self, message):
        message.set_text(self._text)

    def set_task_output(self, message):
        self.output = message.get_text()


class ServiceContainer:
    def run(self):
        threading.Thread(target=self._wait_for_interrupt, daemon=True).start()
        output = None
        while True:
            text = call(_SERVER, "exchange_task", os.environ["FAKE_SESSION"], output)
            if text is None:
                return
            context = _TaskContext(text)
            self.on_invoke(context)
            output = context.output

    def _wait_for_interrupt(self):
        os.read(sys.stdin.fileno(), 1)
        self.on_service_interrupt(None)
        # Symphony kills a service whose task outlasts the cleanup period.
        threading.Event().wait(10)
        os._exit(1)
