"""The figures and sentences that every report shares."""
