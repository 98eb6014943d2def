from anyq.config.clouds import Ec2Config
from anyq.config.kinds import read_pool
from anyq.server import boot_data
from tests.clouds import guests

INVITATION = {
    "who": f"pilot:{'p' * 64}:12",
    "secret": "5" * 64,
    "pin": "7" * 64,
    "instance": "1" * 12,
    "pool": "p" * 64,
}
INVITATION |= {"name": "vm12#12", "owner": "ana"}


def boot(**settings):
    config = read_pool("p", {"kind": "ec2", "flavours": ["m5.large"], "budget": "unlimited", **settings})
    return boot_data.for_agent(config, INVITATION, ("192.0.2.1", 7400))


def test_it_fits_ec2_and_keeps_its_secret_in_a_private_file():
    text = boot(spot=True)
    assert len(text.encode()) < Ec2Config.max_user_data_bytes
    assert text == boot(spot=True)
    assert INVITATION["secret"] not in text
    assert guests.invitation(text).items() >= (INVITATION | {"addresses": [["192.0.2.1", 7400]]}).items()
    assert [each["permissions"] for each in guests.document(text)["write_files"]] == ["0600"]


def test_only_a_spot_instance_is_told_where_notices_are():
    assert ["spot_notices" in guests.invitation(boot(spot=spot)) for spot in (True, False)] == [True, False]
