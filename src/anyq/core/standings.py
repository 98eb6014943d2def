"""What each account holds, or would after exchanges that are imagined. Unlike in the books, a backlog holds nothing."""

from copy import copy

from anyq.core.accounts import PAST_WEIGHT, Account, Books, Load, Payer


class Standings:
    def __init__(self, books: Books, now: float) -> None:
        self.books, self.now = books, now
        self._accounts: dict[Account, Account] = {}

    def of(self, account: Account) -> Account:
        if account not in self._accounts:
            account.age(self.now, self.books.terms.half_life_s)
            self._accounts[account] = copy(account)
            self._accounts[account].claimed = list(account.held)
        return self._accounts[account]

    def add(self, payer: Payer, load: Load, times: int) -> None:
        for account in map(self.of, (payer.member, *payer.path)):
            account.claimed = [old + amount * times for old, amount in zip(account.claimed, load, strict=True)]

    def level(self, account: Account, more_cores: float = 0) -> float:
        """The cores above its allocation, per weight."""
        return self._level(account, self.books.cores(self.of(account).claimed) + more_cores)

    def past_level(self, account: Account) -> float:
        return self._level(account, self.books.cores(self.of(account).mean))

    def _level(self, account: Account, cores: float) -> float:
        return (cores - self.books.allocated_cores(account)) / account.terms.weight

    def owed(self, payer: Payer, load: Load, rival: Payer | None = None) -> int:
        """How many more of `load` are inside an allocation that is not the rival's too."""
        own = [each for each in payer.allocated if rival is None or each not in rival.path]
        return max((self.of(each).entitled(load) for each in own), default=0) * self.books.terms.rules.keeps_shares

    def borrows(self, payer: Payer, load: Load, rival: Payer, less: Load = (0, 0, 0, 0)) -> bool:
        return all(self.of(each).is_borrowing(load, less) for each in payer.path if each not in rival.path)

    def place(self, payer: Payer, load: Load, is_nice: bool) -> tuple[bool, int, int, list[float]]:
        """Sorts groups, the most deserving first."""
        if not self.books.terms.rules.keeps_shares:
            return (is_nice, 0, -payer.priority[0], [])
        rounds = (n for n, each in enumerate(payer.allocated) if not is_nice and self.of(each).entitled(load))
        levels = [PAST_WEIGHT * self.past_level(each) + (1 - PAST_WEIGHT) * self.level(each) for each in payer.path]
        return (is_nice, next(rounds, self.books.depth), -payer.priority[0], levels[::-1])
