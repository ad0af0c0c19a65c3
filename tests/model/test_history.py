from commutator.model.chat.history import one_call_a_turn


def test_results_that_come_out_of_order_stay_with_their_own_calls():
    calling = {"role": "assistant", "content": "", "tool_calls": [{"id": "a"}, {"id": "b"}]}
    turns = one_call_a_turn([calling, *({"role": "tool", "content": "", "tool_call_id": name} for name in "ba")])
    assert [turn.get("tool_call_id") or turn["tool_calls"][0]["id"] for turn in turns] == list("bbaa")
