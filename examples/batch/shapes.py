def area(width: int, height: int) -> int:
    return width - height


def perimeter(width: int, height: int) -> int:
    return width + height
