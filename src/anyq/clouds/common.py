"""What the adapters have in common."""

import json
import re
from collections.abc import Mapping
from email import message_from_string
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anyq.clouds.cloud import CloudRefused, Flavour, VmRequest
from anyq.errors import InputError

if TYPE_CHECKING:
    from anyq.config.clouds import CloudConfig


def checked_image(config: "CloudConfig", tag_prefix: str, request: VmRequest) -> str:
    """Refuse a request that the pool does not allow, and otherwise return the cloud's name for its image."""
    if not request.tag.startswith(tag_prefix) or not re.fullmatch(r"[A-Za-z0-9-]{1,63}", request.tag):
        raise CloudRefused(f"{request.tag!r} is not a tag of this pool")
    if config.flavour_names and request.flavour not in config.flavour_names:
        raise CloudRefused(f"there is no flavour {request.flavour!r}; there are {', '.join(config.flavour_names)}")
    if request.spot and config.kind != "ec2":
        raise CloudRefused(f"a pool of kind {config.kind} has no spot instances")
    try:
        return config.image_for(request.image)
    except InputError as error:
        raise CloudRefused(str(error)) from error


def listed_flavours(
    config: "CloudConfig", known: Mapping[str, Flavour], names: list[str] | None = None
) -> list[Flavour]:
    """Of the cloud's, those that the pool names, with its prices."""
    names = names or config.flavour_names or list(known)
    if missing := [name for name in names if name not in known]:
        raise CloudRefused(f"the cloud has no flavour {missing[0]!r}")
    return [replace(known[name], price_per_hour=config.prices.get(name, 0)) for name in names]


def no_such_vm(vm_id: str) -> CloudRefused:
    return CloudRefused(f"VM {vm_id} has been deleted")


def own_tag(tag: str | None, tag_prefix: str) -> str:
    return tag if tag and tag.startswith(tag_prefix) else ""


def not_ours(vm_id: str) -> CloudRefused:
    return CloudRefused(f"VM {vm_id} was not made by this pool, so it is left alone")


def ssh_keys(request: VmRequest) -> list[str]:
    lines = (line.strip() for line in (request.ssh_key or "").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def user_data_with_keys(request: VmRequest, max_bytes: int) -> bytes:
    """Keys go to cloud-init as one more part: a key pair would be another object in the cloud, for a crash to leak."""
    content = request.user_data.encode()
    if keys := ssh_keys(request):
        # The boundary is fixed, since a repeated call must be the same call.
        parts = MIMEMultipart(boundary=f"={request.tag}=")
        if "mime-version:" in request.user_data[:4096].lower():  # This is how cloud-init tells.
            parts.attach(message_from_string(request.user_data))
        elif request.user_data:
            parts.attach(MIMEText(request.user_data, "plain"))  # cloud-init then goes by its first line.
        ours = {"merge_how": "list(append)+dict(no_replace,recurse_list)+str()", "ssh_authorized_keys": keys}
        parts.attach(MIMEText(f"#cloud-config\n{json.dumps(ours, ensure_ascii=False)}\n", "cloud-config"))
        content = parts.as_string().encode()
    if len(content) > max_bytes:
        raise CloudRefused(f"user data and SSH keys come to {len(content):,} bytes, and the cloud takes {max_bytes:,}")
    return content
