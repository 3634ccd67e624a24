"""The flags of `train` that make it train several models."""

import math

from tfdist_rnn.bank.terms import MAX_MEMBERS, MODES, NO_SERVERS
from tfdist_rnn.cli.command import Command
from tfdist_rnn.errors import InputError
from tfdist_rnn.tasks.bank_members import BankSettings
from tfdist_rnn.tasks.settings import Settings


def define(command: Command) -> None:
    command.section("Several models (member k has the seed --seed + k, and a model directory under members/)")
    command.integer("models", None, "An ensemble of this many; with --one_model_per, for each.", maximum=MAX_MEMBERS)
    command.choice("one_model_per", None, ["file", "series"], "Each file of --data, or each series of a long table.")
    command.integer("patience", None, "A member stops after this many validations in a row without a lower loss.")
    command.choice("bank_mode", "auto", MODES, "As batched products, or each on its own kernel. auto takes the faster.")
    command.integer("group_size", None, "The most members that a device computes at once. By default, by memory.")


def learning_rates(command: Command) -> list[float]:
    given = command.flags.learning_rate
    try:
        rates = [float(each) for each in given.split(",")]
    except ValueError:
        rates = [math.nan]
    if not all(0 <= rate < math.inf for rate in rates):
        raise InputError(
            f"--learning_rate must be a number of at least 0, or a list such as 0.01,0.001; got {given!r}."
        )
    if len(rates) == 2 and given.startswith("0,") and "." not in given and "e" not in given.lower():
        raise InputError(f"--learning_rate={given} would be two rates. Write a decimal with a point.")
    return rates


def bank_settings(command: Command, settings: Settings) -> BankSettings | None:
    """`None` for a run of one model."""
    flags, rates = command.flags, learning_rates(command)
    if flags.models is None and flags.one_model_per is None and len(rates) == 1:
        for name in ("patience", "bank_mode", "group_size"):
            if flags[name].value != flags[name].default:
                raise InputError(f"--{name} is for several models. Add --models, which may be 1, or --one_model_per.")
        return None
    if settings.strategy == "parameter_server":
        raise InputError(NO_SERVERS)
    if flags.one_model_per == "file" and not settings.data:
        raise InputError("--one_model_per=file needs --data: several files, a directory or a pattern.")
    if flags.one_model_per == "series" and not settings.table.id_columns:
        raise InputError("--one_model_per=series needs a table, and --id_columns to tell its series apart.")
    if len(rates) > 1 and flags.models not in (None, len(rates)):
        raise InputError(
            f"--learning_rate has {len(rates)} rates, and --models={flags.models}. Give one rate, or one for each."
        )
    if flags.patience and settings.valid_fraction == 0 and not settings.valid_data:
        raise InputError("--patience needs validation data. Leave --valid_fraction=0 out, or give --valid_data.")
    return BankSettings(
        rates=rates * (flags.models or 1) if len(rates) == 1 else rates,
        one_model_per=flags.one_model_per,
        patience=flags.patience,
        mode=flags.bank_mode,
        group_size=flags.group_size,
    )
