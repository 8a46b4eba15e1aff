"""The script that puts suggestions in a reply box, and the three pages that are built on it."""

import io
import json
import re
import zipfile
from collections.abc import Sequence
from importlib.resources import files
from urllib.parse import urlsplit

from offrl.core.errors import UserError

SCRIPT = "/offrl.js"
ZENDESK_SDK = "https://static.zdassets.com/zendesk_app_framework_sdk/2.0/zaf_sdk.min.js"
PAGES = {
    "/": ("page.html", "page.js"),
    "/apps/zendesk": ("app.html", "app.js", "zendesk.js"),
    "/apps/chatwoot": ("app.html", "app.js", "chatwoot.js"),
}


def origin_of(given: str, flag: str = "--origin") -> str:
    """As a browser spells it."""
    match = re.fullmatch(r"(https?)://([a-z0-9.-]+|\[[0-9a-f:]+\])(:\d{1,5})?/?", given.strip().lower())
    if not match:
        raise UserError(f"{flag}: `{given}` is not one origin, such as https://acme.zendesk.com, with no path or *.")
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{'' if port == {'http': ':80', 'https': ':443'}[scheme] else port}"


def web_file(name: str) -> str:
    return files("offrl.serving.web").joinpath(name).read_text("utf-8")


def page(path: str, origins: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Its HTML and headers. Only the given origins may frame it."""
    html, *scripts = PAGES[path]
    sdk = ZENDESK_SDK if "zendesk.js" in scripts else ""
    tags = [
        f'<script src="{source}"></script>' for source in (sdk, "../" * (path.count("/") - 1) + SCRIPT[1:]) if source
    ]
    tags += [f"<script>\n{web_file(name)}</script>" for name in scripts]
    policy = (
        f"default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'; script-src 'self' 'unsafe-inline' {sdk}; "
        f"frame-ancestors 'self' {' '.join(origins)}"
    )
    return web_file(html).replace("<script></script>", "\n".join(tags)), {"Content-Security-Policy": policy}


def zendesk_package(server: str, email: str) -> bytes:
    """The zip that Zendesk installs. It frames the server's own page, so it never needs an update."""
    origin = origin_of(server, "URL")
    manifest = {
        "name": "offrl",
        "author": {"name": "offrl", "email": email, "url": origin},
        "defaultLocale": "en",
        "private": True,
        "version": "1.0.0",
        "frameworkVersion": "2.0",
        "location": {"support": {"ticket_sidebar": {"url": f"{origin}/apps/zendesk", "flexible": True}}},
        "domainWhitelist": [urlsplit(origin).hostname],
        "parameters": [{"name": "token", "type": "text", "required": True, "secure": True, "scopes": ["header"]}],
    }
    words = {
        "name": "offrl",
        "short_description": "Suggested replies",
        "long_description": "Suggests replies from your own offrl server.",
        "installation_instructions": "Enter the server's OFFRL_TOKEN.",
        "parameters": {"token": {"label": "The server's OFFRL_TOKEN", "helpText": "It never reaches a browser."}},
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as package:
        package.writestr("manifest.json", json.dumps(manifest, indent=2))
        package.writestr("translations/en.json", json.dumps({"app": words}, indent=2))
    return content.getvalue()
