import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** As a managed cluster: messages are capped at 1 MiB, and few topic settings may be given. */
public class ManagedPolicy implements CreateTopicPolicy {
    private static final Set<String> ALLOWED =
        Set.of("cleanup.policy", "retention.ms", "retention.bytes", "max.message.bytes");

    public void validate(RequestMetadata request) {
        if (request.topic().startsWith("__")) return;
        request.configs().forEach((name, value) -> {
            if (!ALLOWED.contains(name) || (name.equals("max.message.bytes") && Long.parseLong(value) > 1 << 20)) {
                throw new PolicyViolationException(name + "=" + value + " is not allowed");
            }
        });
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}
