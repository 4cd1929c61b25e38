"""A stand-in for a Unity player. It speaks ML-Agents' protocol, under that client's Python.

Agent i of eight decides at every (i % 3 + 1)th step. It sees a cue of -1 or 1, and earns 1 for an
action that matches. After five decisions its episode ends; for odd agents it is interrupted.
STAND_IN says which parts the actions have, and with "visual" the cue is a picture. A discrete
action 2 is masked, and ends this process. The pauses between steps go to the file STAND_IN_PAUSES.
The engine's settings go to the file STAND_IN_ENGINE. With "hanging" it stops answering at its first
step, and writes its process id to the file `hung`.
"""

import importlib
import os
import random
import sys
import time

import grpc

KIND = os.environ.get("STAND_IN", "continuous")
NAME = "Cue?team=0"


def message(module, name):
    return getattr(importlib.import_module(f"mlagents_envs.communicator_objects.{module}"), name)


Message = message("unity_message_pb2", "UnityMessageProto")
OK = {"status": 200}
Stub = message("unity_to_external_pb2_grpc", "UnityToExternalProtoStub")


class Agent:
    def __init__(self, number):
        self.number, self.period = number, number % 3 + 1
        self.start()

    def start(self):
        self.decisions, self.reward, self.cue = 0, 0.0, random.choice([-1, 1])

    def act(self, action):
        scores = [1 - abs(x - 0.5 * self.cue) for x in action.continuous_actions]
        scores += [float(x == (self.cue > 0)) for x in action.discrete_actions]
        assert 2 not in action.discrete_actions
        self.decisions, self.reward = self.decisions + 1, sum(scores) / len(scores)
        self.cue = random.choice([-1, 1])

    def report(self, infos, done=False):
        info = infos.add(id=self.number, reward=self.reward, done=done)
        info.max_step_reached = done and self.number % 2 == 1
        info.action_mask.extend([False, False, True] if "discrete" in KIND else [])
        vector = info.observations.add(name="vector", shape=[2])
        vector.float_data.data.extend([0 if "visual" in KIND else self.cue, self.decisions / 5])
        if "visual" in KIND:
            info.observations.add(name="camera", shape=[1, 5, 5]).float_data.data.extend(
                [self.cue > 0] * 25
            )


def describe(output):
    spec = output.rl_initialization_output.brain_parameters.add(brain_name=NAME).action_spec
    spec.num_continuous_actions = "continuous" in KIND
    spec.num_discrete_actions = "discrete" in KIND
    spec.discrete_branch_sizes.extend([3] if "discrete" in KIND else [])


def main():
    port = sys.argv[sys.argv.index("--mlagents-port") + 1]
    stub, hello = (
        Stub(grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])),
        Message(header=OK),
    )
    hello.unity_output.rl_initialization_output.communication_version = "1.5.0"
    hello.unity_output.rl_initialization_output.capabilities.baseRLCapabilities = True
    random.seed(stub.Exchange(hello, wait_for_ready=True).unity_input.rl_initialization_input.seed)
    reply, pauses, asking = stub.Exchange(Message(header=OK)), [], []
    while reply.header.status == 200:
        command, sent = reply.unity_input.rl_input, Message(header=OK)
        infos = sent.unity_output.rl_output.agentInfos[NAME].value
        if command.side_channel and "STAND_IN_ENGINE" in os.environ:
            with open(os.environ["STAND_IN_ENGINE"], "ab") as file:
                file.write(command.side_channel)
        if command.command != 1 and "hanging" in KIND:
            with open("hung", "w") as file:
                print(os.getpid(), file=file)
            time.sleep(120)
        if command.command == 1:  # Reset.
            agents, clock = [Agent(number) for number in range(8)], -1
            describe(sent.unity_output)
        else:
            for agent, action in zip(asking, command.agent_actions[NAME].value, strict=True):
                agent.act(action)
        clock += 1
        asking = [agent for agent in agents if (clock + agent.number + 1) % agent.period == 0]
        for agent in asking:
            if agent.decisions == 5:
                agent.report(infos, done=True)
                agent.start()
            agent.report(infos)
        began = time.perf_counter()
        reply = stub.Exchange(sent)
        pauses.append(time.perf_counter() - began)
    if "STAND_IN_PAUSES" in os.environ:
        with open(os.environ["STAND_IN_PAUSES"], "w") as file:
            print(*pauses, file=file)


main()
