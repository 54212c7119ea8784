"""Small programs to mend until their tests pass."""

import textwrap

from benchmarks.tasks.scenario import Question, Scenario


def _mending(sources, imports, checks):
    """`checks` maps each test's name to an expression and the value that it must have."""
    first = next(iter(sources))
    tests = f"import unittest\n\n{imports}\n\n\nclass Tests(unittest.TestCase):\n" + "\n".join(
        f"    def test_{name}(self):\n        self.assertEqual({call}, {value!r})\n"
        for name, (call, value) in checks.items()
    )
    prompt = (
        f"The tests in test_{first} fail (`python -m unittest` runs them). "
        f"Fix the bug in {' or '.join(sources)} so that they pass. Don't change the tests."
    )
    files = {name: textwrap.dedent(source).lstrip() for name, source in sources.items()}
    return Scenario((Question(prompt),), files | {f"test_{first}": tests}, tests=f"test_{first}")


def even_median():
    """A case is not handled."""
    source = '''
    def mean(values):
        return sum(values) / len(values)


    def median(values):
        """The middle value, or the mean of the two middle values."""
        ordered = sorted(values)
        return ordered[len(ordered) // 2]
    '''
    checks = {
        "mean": ("mean([1, 2, 6])", 3),
        "odd": ("median([9, 1, 5])", 5),
        "even": ("median([4, 1, 3, 10])", 3.5),
    }
    return _mending({"stats.py": source}, "from stats import mean, median", checks)


def last_page():
    """A range stops too early."""
    source = '''
    def pages(items, size):
        """Split items into lists of `size`. The last one may be shorter."""
        return [items[n * size : (n + 1) * size] for n in range(len(items) // size)]
    '''
    checks = {
        "whole": ("pages([1, 2, 3, 4], 2)", [[1, 2], [3, 4]]),
        "remainder": ("pages([1, 2, 3], 2)", [[1, 2], [3]]),
        "empty": ("pages([], 3)", []),
    }
    return _mending({"paging.py": source}, "from paging import pages", checks)


def percent_off():
    """The bug is in a module that the tested one imports."""
    cart = """
    from pricing import discounted


    def total(items, percent_off=0):
        return discounted(sum(price * count for price, count in items), percent_off)
    """
    pricing = '''
    def discounted(amount, percent):
        """The amount after `percent` per cent is taken off."""
        return round(amount - amount * percent, 2)
    '''
    checks = {
        "plain": ("total([(2.5, 2), (10, 1)])", 15),
        "tenth_off": ("total([(20, 2)], 10)", 36),
    }
    return _mending({"cart.py": cart, "pricing.py": pricing}, "from cart import total", checks)


def century_years():
    """A rule lacks its exception."""
    source = """
    def is_leap(year):
        return year % 4 == 0 and year % 100 != 0


    def days_in_year(year):
        return 366 if is_leap(year) else 365
    """
    checks = {
        "common": ("days_in_year(2023)", 365),
        "leap": ("days_in_year(2024)", 366),
        "century": ("days_in_year(1900)", 365),
        "fourth_century": ("days_in_year(2000)", 366),
    }
    return _mending({"years.py": source}, "from years import days_in_year", checks)


def first_word():
    """It raises."""
    source = '''
    def count_words(text):
        """How often each word occurs, in lower case."""
        counts = {}
        for word in text.lower().split():
            counts[word] += 1
        return counts


    def commonest(text):
        counts = count_words(text)
        return max(counts, key=counts.get)
    '''
    checks = {
        "counts": ("count_words('To be or to go')", {"to": 2, "be": 1, "or": 1, "go": 1}),
        "commonest": ("commonest('a b B')", "b"),
    }
    return _mending({"words.py": source}, "from words import commonest, count_words", checks)


SEEN = (even_median, last_page, percent_off)
UNSEEN = (century_years, first_word)
