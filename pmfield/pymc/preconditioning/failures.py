"""How a failure to precondition reaches the user. It affects speed alone."""

from pmfield.inference.convergence import warn_not_converged


def warn_poorly_preconditioned(cause: str) -> None:
    warn_not_converged(f"{cause} The posterior is unchanged, but sampling may be slow.")
