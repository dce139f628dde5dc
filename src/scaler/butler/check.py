"""A conformance checker: calls a Butler as a scheduler would, and reports violations of the webhook contract."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Literal, NamedTuple

import msgspec

from scaler.errors import ConfigurationError
from scaler.protocol.webhooks import Demand, GroupListing, WorkerResponse
from scaler.tags import expand_tag_prefixes, parse_tags
from scaler.transport.webhook_client import ButlerCallError, Response, WebhookSession


class CheckResult(NamedTuple):
    verdict: Literal["ok", "note", "wrong"]  # a note concerns an optional part of the contract
    rule: str
    detail: str = ""


class _ViolationError(Exception):
    """The Butler violated the rule under test."""


class _AdvisoryError(Exception):
    """The Butler conforms, but lacks an optional feature or could not be checked."""


async def check_butler(url: str, credential: str, tags: Sequence[str], report: Callable[[CheckResult], None]) -> None:
    """Check the Butler at `url`, authenticating with `credential`, and pass each result to `report`.

    This starts a few real groups with `tags`, and releases them.
    """
    if not url.lower().startswith(("http://", "https://")):
        raise ConfigurationError(f"{url!r} is not a Butler's URL, such as http://127.0.0.1:2346")
    async with aclosing(WebhookSession(credential)) as session:
        checker = _ContractChecker(session, url.rstrip("/"), list(tags))
        for rule, check in checker.rules.items():
            try:
                await check()
            except _AdvisoryError as advisory:
                report(CheckResult("note", rule, str(advisory)))
            except _ViolationError as violation:
                report(CheckResult("wrong", rule, str(violation)))
            except ButlerCallError as error:
                report(CheckResult("wrong", rule, f"it {error}"))
            else:
                report(CheckResult("ok", rule))


class _ContractChecker:
    """Runs the checks in `rules` against the Butler at `url`, using `session` and requesting groups with `tags`."""

    def __init__(self, session: WebhookSession, url: str, tags: list[str]) -> None:
        self._session = session
        self._url = url
        self._tags = tags
        self._started_group_ids: list[str] = []
        self._worker_ids: set[str] = set()
        self._has_connected = False
        self.rules = {
            "An empty request starts nothing": self._check_empty_request,
            "A request with only the required fields is served": self._check_minimal_request,
            "Optional and unknown fields are accepted": self._check_optional_fields,
            "A tag that it lacks starts nothing": self._check_unknown_tag,
            "A repeated Idempotency-Key starts nothing more": self._check_idempotency,
            "GET /groups lists what was started": self._check_listing,
            "Callers without the credential are rejected": self._check_authentication,
            "Its groups can be released": self._check_release,
            "Releasing twice succeeds": self._check_release,
            "Releasing an unknown id succeeds": self._check_unknown_release,
        }

    async def _check_empty_request(self) -> None:
        if (await self._request_groups([])).worker_groups:
            raise _ViolationError("it started a group when no task was queued")

    async def _check_minimal_request(self) -> None:
        response = await self._request_groups([Demand(self._tags, 1)])
        if not response.worker_groups:
            reasons = "".join(f" ({refusal.reason})" for refusal in response.refusals)
            raise _AdvisoryError(
                f"it started no group{reasons}, so most checks were skipped: pass --tags that it serves"
            )
        for group in response.worker_groups:
            if group.tags is not None and not expand_tag_prefixes(parse_tags(group.tags)).issuperset(self._tags):
                raise _ViolationError(f"the group's tags {group.tags} do not satisfy {self._tags}")

    async def _check_optional_fields(self) -> None:
        entry = {"tags": self._tags, "count": 1, "workers": 1, "prefer": ["os:linux"], "runtime": "python:3.15"}
        await self._request_groups([entry | {"from_a_later_version": True}])

    async def _check_unknown_tag(self) -> None:
        if (await self._request_groups([Demand([f"unknown:{uuid.uuid4().hex}"], 1)])).worker_groups:
            raise _AdvisoryError(
                "it started a group for a random tag, which is correct only if its workers accept any tag"
            )

    async def _check_idempotency(self) -> None:
        # A Butler at its group limit would start nothing for either request.
        await self._release_groups(self._started_group_ids)
        idempotency_key, tasks = uuid.uuid4().hex, [Demand(self._tags, 1)]
        await self._request_groups(tasks, idempotency_key=idempotency_key)
        count = len(self._started_group_ids)
        await self._request_groups(tasks, idempotency_key=idempotency_key, is_retry=True)
        if len(self._started_group_ids) > count:
            raise _AdvisoryError("it started another group, so each lost response creates a duplicate")

    async def _check_listing(self) -> None:
        response = await self._send_request("/groups")
        if response.status in (404, 405, 501):
            raise _AdvisoryError("it has no GET /groups, so users cannot see why a group is pending")
        listed = {group.worker_group_id for group in response.decode_json(GroupListing).worker_groups}
        if self._started_group_ids and self._started_group_ids[-1] not in listed:
            raise _ViolationError(f"{self._started_group_ids[-1]} is missing")

    async def _check_authentication(self) -> None:
        response = await self._send_request("/release", {"worker_group_ids": []}, is_authorized=False)
        if response.is_success:
            raise _AdvisoryError("anyone who can reach it can start and stop groups")

    async def _check_release(self) -> None:
        if not self._started_group_ids:
            raise _AdvisoryError("it started no group, so this was not checked")
        await self._release_groups(self._started_group_ids)

    async def _check_unknown_release(self) -> None:
        await self._release_groups([str(uuid.uuid4())])

    async def _release_groups(self, group_ids: list[str]) -> None:
        if group_ids:
            response = await self._send_request("/release", {"worker_group_ids": group_ids})
            response._replace(body=response.body or b"{}").decode_json(dict)

    async def _request_groups(
        self, tasks: Sequence[object], *, idempotency_key: str = "", is_retry: bool = False
    ) -> WorkerResponse:
        """POST `tasks` to /request with `idempotency_key`. Unless `is_retry`, verify that the returned ids are new."""
        idempotency_key = idempotency_key or uuid.uuid4().hex
        http_response = await self._send_request("/request", {"tasks": tasks}, idempotency_key=idempotency_key)
        group_ids = _extract_group_ids(http_response.body)
        known_ids = set(self._started_group_ids)
        self._started_group_ids += [group_id for group_id in group_ids if group_id not in known_ids]
        response = http_response.decode_json(WorkerResponse)
        if is_retry:
            return response
        for group in response.worker_groups:
            if group.worker_group_id in known_ids:
                raise _ViolationError(f"the group id {group.worker_group_id} was used before")
            known_ids.add(group.worker_group_id)
            if not group.worker_ids:
                raise _ViolationError(f"the group {group.worker_group_id} has no worker ids")
            for worker_id in group.worker_ids:
                if worker_id in self._worker_ids:
                    raise _ViolationError(f"the worker id {worker_id} was used before")
                if "," in worker_id:
                    raise _ViolationError(f"the worker id {worker_id} contains a comma, the separator of --worker-ids")
                self._worker_ids.add(worker_id)
        return response

    async def _send_request(
        self, path: str, body: object = None, *, idempotency_key: str = "", is_authorized: bool = True
    ) -> Response:
        """Send `body` as JSON to `path`, passing `idempotency_key` and `is_authorized` to the session.

        A connection or credential error on the first request raises ConfigurationError.
        """
        url, data = self._url + path, None if body is None else msgspec.json.encode(body)
        try:
            response = await self._session.send_request(
                url, data, idempotency_key=idempotency_key, is_authorized=is_authorized
            )
        except ButlerCallError as error:
            if not (error.was_sent or self._has_connected):
                raise ConfigurationError(f"the Butler at {self._url} {error}") from None
            raise
        if response.status in (401, 403) and not self._has_connected:
            raise ConfigurationError(f"{self._url} rejects the credential: run this with the Butler's token")
        self._has_connected = True
        return response


def _extract_group_ids(body: bytes) -> list[str]:
    """Return the group ids in `body` without validation, so that an invalid response's groups are also released."""
    try:
        return [str(group["worker_group_id"]) for group in msgspec.json.decode(body)["worker_groups"]]
    except msgspec.DecodeError, UnicodeError, LookupError, TypeError:
        return []
