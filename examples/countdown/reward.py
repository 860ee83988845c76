import re


def solves(completion: str, nums: list[int], target: int) -> bool:
    """The answer must use each number once, and come to the target."""
    found = re.search(r"<answer>([\d+*/() -]{1,50})</answer>\s*$", completion)
    if not found or "**" in found[1] or sorted(map(int, re.findall(r"\d+", found[1]))) != sorted(nums):
        return False
    try:
        return abs(eval(found[1]) - target) < 1e-9
    except (SyntaxError, TypeError, ZeroDivisionError):
        return False
