"""What can go wrong with one request. Each fault takes the usual handling, and returns the reply to send."""

import time
from dataclasses import replace

from tests.support.hub.wire import Reply, as_json

GATEWAY_PAGE = Reply(b"<html><h1>504 Gateway Time-out</h1></html>", 504, {"Content-Type": "text/html"})


def refuse(status, message="Refused", headers=None):
    return lambda handle: as_json({"error": message}, status, headers)


def quota_used_up(seconds):
    return refuse(429, "Too many requests", {"RateLimit": f'"api";r=0;t={seconds}'})


def commit_cap(wait):
    """The header describes another quota, and only the text tells the wait."""
    text = f"You have exceeded the rate limit for repository commits. You can retry this action in about {wait}."
    return refuse(429, text, {"RateLimit": '"api";r=950;t=200'})


def gateway_timeout(handle):
    return GATEWAY_PAGE


def gateway_timeout_after_applying(handle):
    handle()
    return GATEWAY_PAGE


def stall(seconds, *, applied=False):
    def fault(handle):
        if applied:
            handle()
        time.sleep(seconds)
        return GATEWAY_PAGE

    return fault


def cut_off(after):
    return lambda handle: replace(handle(), cut_after=after)


def as_usual(handle):
    return handle()


def preceded_by(action):
    def fault(handle):
        action()
        return handle()

    return fault


def followed_by(action):
    def fault(handle):
        reply = handle()
        action()
        return reply

    return fault
