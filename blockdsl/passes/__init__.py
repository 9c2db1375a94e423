"""The pass driver, and the target-independent passes on block UOps. common.py orders them.

- Constant folding and algebraic simplification: arithmetic.py, movement.py and control.py hold
  the rules, and simplify.py applies them.
- Dead code elimination (DCE): dce.py.
- Induction variable substitution: induction.py.
- Common subexpression elimination (CSE) needs no pass. ir/uop.py interns pure nodes, so equal
  expressions are one node.
- Loop-invariant code motion (LICM) needs no pass either. `Schedule` in ir/traverse.py places
  each pure node outside every loop that its operands allow.
"""
