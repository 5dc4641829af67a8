"""The simulator behind `tailrace plan`: the real ledger, among modelled engines and a trainer."""
