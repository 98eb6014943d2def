"""Numbers as the report writes them."""


def show_amount(amount: float) -> str:
    """Fractions only where they matter, and never 0 for something that is not."""
    if amount == 0 or amount >= 100:
        return f"{amount:,.0f}"
    return f"{amount:.1f}" if amount >= 0.1 else "<0.1"


def show_share(share: float) -> str:
    return f"{share:.1%}" if share == 0 or share >= 0.001 else "<0.1%"
