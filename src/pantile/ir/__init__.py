"""The intermediate representation: types, ops, programs and schedules."""
