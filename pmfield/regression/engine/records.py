"""Restore a regression's distribution from its saved form."""

from pmfield.core.atoms import Atoms
from pmfield.data.support import Support
from pmfield.io.fit_record import decode_quantizer
from pmfield.io.loading import restore
from pmfield.io.storage import FORMAT_VERSION, Record
from pmfield.regression.engine import schemas
from pmfield.regression.engine.distribution import SharedDistribution
from pmfield.regression.engine.groups import GroupDistribution, OwnFit
from pmfield.regression.interface import ConditionalDistribution
from pmfield.results.fit import Fit


def decode_distribution(record: Record) -> ConditionalDistribution:
    lower, upper = record["bounds"].tolist()
    support = Support(lower, upper, False)
    shared = SharedDistribution(
        support,
        tuple(
            schemas.decode_model(m, support)
            for m in schemas.list_items(record["models"])
        ),
        _decode_fit(record["pooled"]) if "pooled" in record else None,
        record["weights"],
        schemas.decode_point_masses(record["point_masses"])
        if "point_masses" in record
        else None,
        schemas.FAVOURITES.decode(record["favourites"])
        if "favourites" in record
        else None,
        decode_quantizer(record),
        decode_quantizer(record["common"]),
        bool(record.get("has_null_drift", False)),
        float(record.get("null_draw_factor", 1.0)),
    )
    if "own_fits" not in record:
        return shared
    own_fits = {
        int(key.removeprefix("level_")): OwnFit(
            _decode_fit(own["fit"]), own["weight"], Atoms(*own["point_masses"])
        )
        for key, own in record["own_fits"].items()
    }
    return GroupDistribution(shared, own_fits)


def _decode_fit(record: Record) -> Fit:
    return restore("fit", record, FORMAT_VERSION)
