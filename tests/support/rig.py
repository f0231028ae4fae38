"""tests/lib's rig, with the kit's own gateway and late bucket before each fake replica."""

from harness import rig
from harness.rig import QUICK, SECRET, TOKEN, Answer, eventually
from lorakit.local.bucket import LateBucket
from lorakit.local.gateway import Gateway

__all__ = ["QUICK", "SECRET", "TOKEN", "Answer", "Rig", "eventually"]


class Rig(rig.Rig):
    def gateway_for(self, replica):
        return Gateway(replica.url, TOKEN)

    def late(self, index, lag_s, **options):
        mirror = self.folder / f"mirror-{index}"
        self.gateways[index].bucket = LateBucket(self.bucket, mirror, lag_s, own_disk=self.folder / "own", **options)
