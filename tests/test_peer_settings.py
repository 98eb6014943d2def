"""What anyq.toml and an invitation may say of other servers."""

import codecs

import pytest

from anyq import config
from anyq.errors import InputError
from anyq.server.peers.link import read_invitation

POOL = '[pools.centre]\nkind = "anyq"\ninvitation = "/etc/anyq/centre.json"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[pools.centre]\nkind = "anyq"', "pools.centre: .* field invitation"),
        (POOL.replace("/etc/anyq/", ""), "absolute path"),
        (POOL + 'depth = "all"', 'pools.centre.depth: .* "classes"'),
        (POOL + 'ssh = "login"', "ssh is for batch systems"),
        (POOL + 'depth = "totals"\nleased = true', "need depth"),
        ("[peers.lab]", "peers.lab: say whom it may act for"),
        ('[peers.lab]\nrename = { ana = "root" }', "never acts as root"),
        (POOL + '[peers.lab]\nusers = ["ana"]\nonward = ["center"]', "peers.lab.onward: there is no pool 'center'"),
        ('[peers."a:b"]\nusers = ["ana"]', "a peer's name"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, words):
    (path := tmp_path / "anyq.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        config.read(str(path))


def test_an_invitation_is_private_and_survives_an_editor(tmp_path):
    path = tmp_path / "centre.json"
    path.write_bytes(codecs.BOM_UTF8 + b'{"who": "w", "secret": "s",\r\n"pin": "p", "addresses": [["a", 1]]}\r\n')
    path.chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        read_invitation(str(path))
    path.chmod(0o600)
    assert read_invitation(str(path)).addresses == [("a", 1)]
    path.write_text("anyq_0123")
    with pytest.raises(InputError, match="not a file from `anyq peer invite`"):
        read_invitation(str(path))
