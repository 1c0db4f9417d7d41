"""Damage to a blob after it was checked, and before the step that reads it."""


def damage_before(monkeypatch, module, step, blob):
    real = getattr(module, step)

    def damaging(*arguments, **options):
        blob.chmod(0o644)
        with blob.open("ab") as file:
            file.write(b" ")
        return real(*arguments, **options)

    monkeypatch.setattr(module, step, damaging)
