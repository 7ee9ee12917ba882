from homeserve.config.load import load_settings
from homeserve.config.units import MIB
from tests.release.fields import RELEASE, kept, released


def test_the_released_config_keeps_every_value():
    written = released("config.yaml")
    meant = written | {
        "model": str(RELEASE / written["model"]),
        "chat_template": str(RELEASE / written["chat_template"]),
        "listen": written["listen"] | {"keyless_addresses": ["127.0.0.2/32"]},
        "memory": written["memory"] | {"headroom_bytes": MIB, "host_cache_bytes": 32 * MIB},
    }
    assert kept(meant, load_settings(RELEASE / "config.yaml").settings.model_dump(mode="json")) == meant
