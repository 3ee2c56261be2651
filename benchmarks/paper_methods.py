"""The methods of `benchmarks.papers`, each with the settings that it may choose from on validation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    """`variant` and each of the `candidates` are as in `mccr compare`. It starts from what `base` has chosen."""

    name: str
    variant: str
    candidates: tuple[str, ...] = ("",)
    base: "Method | None" = None


def _penalised(name: str, variant: str, weakest: float) -> Method:
    """A comparator with plain scores and only a penalty per row, for which it tries two weights."""
    candidates = tuple(f"loss.row_l2={weakest * factor:g}" for factor in (1, 5))
    return Method(name, f"{variant},model.negative_slope=1,loss.l2=0", candidates)


_POPULARITY = Method("Popularity", "popularity")
_MCCR = Method(
    "MCCR", "train.batch_size=2048,train.learning_rate=0.003", ("loss.temperature=0.3", "loss.temperature=0.2")
)
_UNCAPPED = (
    "loss.criteria_targets=null,train.max_steps=20000,train.min_steps=20,train.patience=5,train.validation_users=5000"
)
MCCR_PAPER = (
    _POPULARITY,
    Method("ALS", "als", ("model.l2=6", "model.l2=30")),
    _penalised("GC-MC", "gc-mc", 0.01),
    _penalised("SpectralCF", "spectral-cf", 0.02),
    _penalised("NGCF", "ngcf", 0.2),
    _penalised("DGCF", "dgcf", 0.004),
    _penalised("LightGCN", "lightgcn", 0.002),
    _penalised("UBM", "ubm", 0.04),
    _penalised("DMCF", "dmcf", 0.002),
    _penalised("AEMC", "aemc", 0.04),
    _penalised("CFM", "cfm", 0.03),
    _penalised("LightGCN-MC", "lightgcn-mc", 0.002),
    _penalised("CPA-LGC", "cpa-lgc", 0.04),
    _MCCR,
    Method("MCCR-GNN", "no-adjustment", base=_MCCR),
    Method("IPW", "no-adjustment,ipw", base=_MCCR),
    Method("DR", "no-adjustment,dr", base=_MCCR),
    Method("PDA", "no-adjustment,pda", base=_MCCR),
    Method("DecRS", "decrs", base=_MCCR),
    Method("DCF", "dcf", base=_MCCR),
    *(Method(name, name, base=_MCCR) for name in ("mean-attention", "no-contrastive", "no-criteria", "mlp")),
    Method("preset", f"{_MCCR.variant},{_UNCAPPED}"),
)

_MF_BPR = _penalised("MF-BPR", "mf,bpr", 0.004)
_MF_CPR = _penalised("MF-CPR", "mf,cpr", 0.004)
CPR_PAPER = (
    _POPULARITY,
    _MF_BPR,
    _MF_CPR,
    Method("MF-CPR-random", "loss.cpr_beta=1", base=_MF_CPR),
    Method("MF-BPR-dial", "", ("lists.popularity=0.5", "lists.popularity=0"), base=_MF_BPR),
    _penalised("Mult-VAE", "mult-vae", 0.004),
    _penalised("CausE", "cause", 0.004),
    _penalised("Rel-MF", "rel-mf", 0.2),
    _penalised("UBPR", "ubpr", 0.004),
    _penalised("DICE", "dice,model.conformity=0", 0.004),
    *(
        _penalised(f"{name}-{loss.upper()}", f"{name.lower()},{loss}", weakest)
        for name, weakest in (("LightGCN", 0.0004), ("NGCF", 0.02), ("NeuMF", 0.004))
        for loss in ("bpr", "cpr")
    ),
)

EXPERIMENTS = {
    "yahoo-movies": ("mccr.yaml", MCCR_PAPER),
    "tripadvisor": ("mccr.yaml", MCCR_PAPER),
    "ratebeer": ("mccr.yaml", MCCR_PAPER),
    "beeradvocate-balanced": ("cpr.yaml", CPR_PAPER),
}
"""By data set, the job file in jobs/papers and the methods."""
