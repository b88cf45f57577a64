"""Days, months and digits of single Python values, for reasoning about constants."""

from datetime import date
from decimal import Decimal

QUOTIENT_DIGITS, BASE_DIGITS = 16, 4  # The least that a quotient has, and those in one of PostgreSQL's own digits.
UNIX_DAY = 719_162  # 1970-01-01, in days from 0001-01-01.
UNIX_EPOCH = UNIX_DAY * 86_400_000_000


def least_scale(number: Decimal) -> int:
    return len(f"{number:f}".partition(".")[2].rstrip("0"))


def days_before(months: int) -> int:
    return date(months // 12 + 1, months % 12 + 1, 1).toordinal() - 1


def months_before(days: int) -> int:
    day = date.fromordinal(days + 1)
    return 12 * (day.year - 1) + day.month - 1


def add_months(days: int, months: int) -> int:
    month = months_before(days)
    return min(days_before(month + months) + days - days_before(month), days_before(month + months + 1) - 1)
