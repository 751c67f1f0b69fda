"""The HTML document around reports and flame graphs."""

from html import escape


def document(title: str, policy: str, head: str, body: str) -> str:
    """`title` is text, and `policy` a Content-Security-Policy. The empty icon spares a request."""
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>{escape(title)}</title><link rel="icon" href="data:,">{head}</head>'
        f"<body>{body}</body></html>\n"
    )
