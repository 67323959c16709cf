"""Reads what gcd-run prints."""

import re


def results(printed):
    return printed.partition("\n")[2]


def numbers_in(printed):
    return [float(number) for number in re.findall(r" (-?\d[\d.e+-]*)(?=[ )])", results(printed))]
