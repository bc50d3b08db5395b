"""The rate of false rejections, which every task that rejects inputs takes."""


def check_rate(false_rejection: float) -> None:
    if not 0 < false_rejection < 1:
        raise ValueError(
            "The false-rejection rate must lie between 0 and 1, such as 0.05 for 5%, "
            f"but it is {false_rejection}."
        )
