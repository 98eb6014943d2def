"""Code that runs at the start of each of a user's Python processes, to give the server a fault or a wrong clock."""


def inject(anyq, code):
    """From the next command on. Agents and tasks are not affected, since they run without `site`."""
    folder = anyq.root / "injected"
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    anyq.env |= {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
