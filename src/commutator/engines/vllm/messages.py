"""The few messages of vLLM's gRPC protocol that we use. Protobuf skips the fields that are not declared here."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is a number, a name and a type. `[]` marks a repeated one. All others are sent whenever they are set.
_MESSAGES = {
    "TokenIds": "1 ids uint32[]",
    "Bias": "1 key uint32, 2 value float",
    "Sampling": "2 top_k uint32, 3 top_p float, 4 min_p float, 5 seed int64",
    "Decoding": "1 presence_penalty float, 2 frequency_penalty float, 3 repetition_penalty float, "
    "4 logit_bias Bias[], 6 json string",
    "Stopping": "1 max_new_tokens uint32, 2 min_new_tokens uint32, 3 stop_token_ids uint32[], 6 ignore_eos bool",
    "Candidates": "1 top_n uint32",
    "Wanted": "4 output_text bool, 5 output_token_ids bool, 6 output_logprobs bool, 7 output_candidates Candidates",
    "Cache": "2 cache_salt string",
    "GenerateRequest": "1 request_id string, 4 token_ids TokenIds, 5 temperature float, 6 sampling Sampling, "
    "7 decoding Decoding, 8 stopping Stopping, 9 response Wanted, 10 kv Cache",
    "Candidate": "1 id uint32, 2 logprob float",
    "CandidateList": "1 tokens Candidate[]",
    "Finish": "2 finish_reason int32, 9 num_cached_tokens uint32",
    "Output": "4 token_ids uint32[], 5 logprobs float[], 7 candidate_tokens CandidateList[], 8 finish_info Finish",
    "GenerateResponse": "2 outputs Output",
    "Parallelism": "3 data_parallel_size uint32, 4 data_parallel_rank uint32, 7 data_parallel_size_local uint32",
    "ServerInfo": "3 instance_id string, 4 parallelism Parallelism, 5 max_model_len uint32, 6 kv_block_size uint32, "
    "7 total_kv_blocks uint64, 8 max_running_requests uint64, 14 effective_attention_block_size uint64",
    "ModelInfo": "1 model_id string, 2 served_model_name string",
    "KvEventSource": "1 transport string, 2 endpoint string, 5 data_parallel_rank uint32",
    "KvEventSources": "1 sources KvEventSource[]",
    "Health": "1 status int32",
}

LENGTH, STOP, ABORTED = 1, 2, 3
SERVING = 1


def _build() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="vllm_subset.proto", package="subset", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, written in (field.split() for field in fields.split(", ") if field):
            kind = written.removesuffix("[]")
            label = field_type.LABEL_OPTIONAL if kind == written else field_type.LABEL_REPEATED
            field = message.field.add(name=name, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".subset.{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
                field.options.packed = kind != written
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"subset.{name}")) for name in _MESSAGES}


MESSAGES = _build()
