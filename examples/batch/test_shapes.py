import unittest

import shapes


class Area(unittest.TestCase):
    def test_area(self) -> None:
        self.assertEqual(shapes.area(3, 4), 12)


class Perimeter(unittest.TestCase):
    def test_perimeter(self) -> None:
        self.assertEqual(shapes.perimeter(3, 4), 14)
