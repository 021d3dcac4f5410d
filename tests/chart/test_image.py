"""The image by itself. Building it here also fills the cache, so the end-to-end tests do not wait for that."""

import json

from support.image import PACKAGES, run_in_image
from support.needs import need
from upswell.sandbox.real_nodes.requirements import require_real_nodes


async def test_the_image_simulates_as_an_ordinary_user_who_cannot_change_it():
    need(require_real_nodes, PACKAGES)

    user, writable, simulated = await run_in_image(
        ["id", "-u"], ["find", "/opt/upswell", "-writable"], ["upswell", "simulate", "-o", "json"]
    )

    assert (user, writable) == ("65532", "")
    assert json.loads(simulated)["requests"] > 1000
