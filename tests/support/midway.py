"""Damage to a blob after it was checked, or a rival's work, just before the step that it would upset."""


def damage_before(monkeypatch, module, step, blob):
    real = getattr(module, step)

    def damaging(*arguments, **options):
        blob.chmod(0o644)
        with blob.open("ab") as file:
            file.write(b" ")
        return real(*arguments, **options)

    monkeypatch.setattr(module, step, damaging)


def once_before(monkeypatch, module, step, rival):
    """Call `rival` just before the step is first taken."""
    real = getattr(module, step)

    def preceded(*arguments, **options):
        monkeypatch.setattr(module, step, real)
        rival()
        return real(*arguments, **options)

    monkeypatch.setattr(module, step, preceded)
