"""Chat rows in which several questions follow each of a few system prompts."""

from tests.support.tiny_models import SENTENCES

EXCHANGES = [("What is two and three?", "It is five."), ("hello", "hello world"), ("The mill?", SENTENCES[0])]


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def battery():
    """Six rows, whose two groups take turns."""
    systems = {"river": SENTENCES[0], "north": SENTENCES[3]}
    return [
        {"id": f"{group}{number}", "group": group, "messages": chat(*exchange, system=system)}
        for number, exchange in enumerate(EXCHANGES)
        for group, system in systems.items()
    ]
