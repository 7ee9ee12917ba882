import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from homeserve.access import Gate, KeyStore, Rights
from homeserve.access.hosts import own_names
from homeserve.config.settings import Listen
from homeserve.values.errors import ConfigError, HomeserveError, RequestError, UsageError


def test_only_the_hash_is_stored_and_only_its_owner_may_read_it(tmp_path):
    store = KeyStore(tmp_path / "state")
    secret = store.add("kitchen", Rights())
    assert secret.removeprefix("hs-") not in store.path.read_text()
    assert stat.S_IMODE(store.path.stat().st_mode) == 0o600


def test_in_the_services_folder_the_group_shares_the_file(tmp_path):
    tmp_path.chmod(0o2770)
    KeyStore(tmp_path).add("kitchen", Rights())
    assert stat.S_IMODE(KeyStore(tmp_path).path.stat().st_mode) == 0o660


def test_keys_added_at_the_same_moment_are_all_kept(tmp_path):
    names = {f"tablet{number}" for number in range(12)}
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: KeyStore(tmp_path).add(name, Rights()), names))
    assert {key.name for key in KeyStore(tmp_path).read()} == names


def test_a_name_is_free_again_once_revoked_but_is_a_new_owner(tmp_path):
    store = KeyStore(tmp_path)
    store.add("küche", Rights())
    with pytest.raises(HomeserveError, match="already"):
        store.add("Küche", Rights())
    store.revoke("küche")
    store.add("küche", Rights())
    old, new = store.read()
    assert old.owner_id != new.owner_id


@pytest.mark.parametrize("name", ["", "a/b", "192.168.1.2", "this box", "a\x1b[2J", "a\n", "a" * 33])
def test_a_name_cannot_pass_for_another_owner_or_hold_escapes(tmp_path, name):
    with pytest.raises(UsageError):
        KeyStore(tmp_path).add(name, Rights())


def test_a_damaged_file_is_reported_and_not_overwritten(tmp_path):
    store = KeyStore(tmp_path)
    store.path.write_text('{"version": 1, "keys": [{"na')
    with pytest.raises(ConfigError, match="damaged"):
        store.add("kitchen", Rights())
    assert store.path.read_text().endswith('"na')


def test_the_boxs_own_names(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "NAS")
    (tmp_path / "resolv.conf").write_text("search attic.example # ours\n")
    (tmp_path / "hosts").write_text("127.0.1.1 store.example nas\n0.0.0.0 ads.example\n")
    names = own_names(tmp_path)
    assert {"nas", "nas.local", "nas.attic.example", "store.example"} <= names
    assert "ads.example" not in names


def test_keys_stay_in_force_when_their_file_vanishes_until_a_reload(tmp_path):
    store = KeyStore(tmp_path)
    kept, revoked = store.add("kitchen", Rights()), store.add("lodger", Rights())
    store.revoke("lodger")
    gate = Gate(Listen(), tmp_path)
    store.path.unlink()
    assert gate.identify(kept, "192.0.2.9").owner.label == "kitchen"
    for secret, refusal in ((revoked, "revoked"), (None, "A key is needed")):
        with pytest.raises(RequestError, match=refusal):
            gate.identify(secret, "127.0.0.1")
    gate.reconfigure(Listen())
    with pytest.raises(RequestError, match="not known"):
        gate.identify(kept, "192.0.2.9")
