# A fixed score penalty per head, linear in the distance.
kind: alibi
